"""What a notebook must run again after an edit, and which modules it must reload."""
