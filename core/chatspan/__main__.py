from chatspan.core.cli import main

main()
