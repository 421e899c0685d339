from dra_driver.cli import main

main()
