"""`python -m lidarseg`, which is also how torchrun starts it."""

from lidarseg.cli.main import main

main()
