from virtual_gpus.cli import main

main()
