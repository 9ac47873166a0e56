import signal

# A script that starts the suite with `&` leaves SIGINT ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
