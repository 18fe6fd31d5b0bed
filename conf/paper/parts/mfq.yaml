# People with at least 20 posts, and their first 100.
include: [mfq-data.yaml, roberta.yaml, rl-mil.yaml]
