"""Files and folders to tables and back, and what each cell means. It knows no torch."""
