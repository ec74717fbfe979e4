"""Text on its way into the oracle stream and out of the text stream. No torch here."""
