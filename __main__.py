"""`headrace` and `python -m headrace`."""

from .driver.interrupts import exit_on_interrupt


def main() -> None:
    exit_on_interrupt()  # before the imports, which take a while
    from .driver import cli

    cli.main()


if __name__ == "__main__":
    main()
