"""`ttsconform compare`: check the tensors that an engine dumped against a golden."""
