from tvm.driver.tvmc.main import main

main()
