"""`python -m jaxctrl` runs the demo."""

from jaxctrl.experiments.demo import main

if __name__ == "__main__":
    main()
