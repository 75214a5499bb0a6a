from ampdoctor.cli.main import main

main(prog_name="ampdoctor")
