"""From a plan to what an engine runs: schedules, their lanes, and where their tables and rings lie."""
