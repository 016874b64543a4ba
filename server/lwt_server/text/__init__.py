"""Between text and tokens: tokenizers, chat templates and the Alpaca format."""
