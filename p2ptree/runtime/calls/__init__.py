"""From a user's arrays and arguments to a Call: what was asked, and where each array lies."""
