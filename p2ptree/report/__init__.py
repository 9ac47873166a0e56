"""What people read about a machine and its plans: text, a picture and a page."""
