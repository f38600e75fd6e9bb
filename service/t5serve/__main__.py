from t5serve.cli import main

main()
