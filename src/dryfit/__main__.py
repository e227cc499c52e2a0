from dryfit.cli import main

raise SystemExit(main())
