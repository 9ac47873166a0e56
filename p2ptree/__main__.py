"""`python -m p2ptree`."""

from p2ptree.cli import main

if __name__ == "__main__":
    main()
