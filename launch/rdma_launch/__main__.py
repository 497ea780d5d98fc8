from rdma_launch.cli.main import main

main()
