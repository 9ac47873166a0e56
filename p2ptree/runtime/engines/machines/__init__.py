"""Jobs on several machines: reduce inside each, cross the network once, broadcast inside."""
