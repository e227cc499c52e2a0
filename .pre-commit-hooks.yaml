- id: dryfit
  name: dryfit check
  description: Check launch scripts and training configs without running them
  entry: dryfit-pre-commit
  language: python
  files: (^|/)(train|launch|finetune|sft|dpo)[^/]*\.(sh|ya?ml)$
