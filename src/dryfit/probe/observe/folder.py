"""What the probe and its readers agree on for an observation's folder. It imports nothing, as every run loads it."""

JOB, MODEL, TOKENIZER = "job.json", "model", "tokenizer"
SOURCES = "sources.jsonl"  # the text fields of some records, before the job made rows of them

VARIABLE = "DRYFIT_FIRST_BATCHES"  # the folder for the first batches of a run
CLAIMED, DONE = "claimed", "done"  # files in it
MOST_ROWS, MOST_TOKENS, MOST_SECONDS = 64, 1 << 18, 20
CALL, TOOLS = "[call]", "[tools]"  # keys of a record in SOURCES
