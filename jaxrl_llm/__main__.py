"""`python -m jaxrl_llm` is the `jaxrl-llm` command."""

import sys

from jaxrl_llm.cli import main

sys.exit(main())
