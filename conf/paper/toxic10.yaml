include: [../toxic10.yaml, parts/roberta.yaml, parts/rl-mil.yaml]
