"""`ttsconform check-server`: black-box checks of an OpenAI-compatible speech endpoint."""
