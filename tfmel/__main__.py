from tfmel.cli import main

main()
