"""Reading audio files, in any usual format."""
