include: [../toxic5.yaml, parts/roberta.yaml, parts/rl-mil.yaml]
