"""What Fulmen knows of the inside of other libraries."""
