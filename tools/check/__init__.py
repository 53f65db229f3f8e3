"""`ttsconform check`: record a user's own model or program, and run the suite on it."""
