"""What every other part may use: errors, options, the journal, and how a patch is made."""
