"""HTTP routes: thin translations to and from the pipeline."""
