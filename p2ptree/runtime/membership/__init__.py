"""Who is in a job, how to wait for them, and the one record of what went wrong."""
