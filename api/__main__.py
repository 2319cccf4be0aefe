from api.commands.cli import main

main()
