from surefoot.cli.app import main

main()
