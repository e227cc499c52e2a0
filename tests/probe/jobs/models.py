"""Real transformers models with bad batches, and with healthy ones that look bad. The argument is a tokenizer."""

import sys
import tempfile

import cases
import peft
import torch
import torch.nn.functional as F
import transformers

SIZE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}
IDS = torch.tensor([[5, 6, 7, 8]])


def llama(kind=transformers.LlamaForCausalLM, **changes):
    return kind(transformers.LlamaConfig(**{"vocab_size": 512, "intermediate_size": 32, **SIZE, **changes}))


def with_label(value, column=2):
    labels = IDS.clone()
    labels[0, column] = value
    return labels


def bad_added_token():
    tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
    model = llama(vocab_size=len(tokenizer))
    tokenizer.add_tokens(["<tool>"])
    model(tokenizer("Please call <tool> now", return_tensors="pt").input_ids)


def bad_generation_opt():
    config = transformers.OPTConfig(vocab_size=64, ffn_dim=16, word_embed_proj_dim=16, **SIZE)
    transformers.OPTForCausalLM(config).eval().generate(IDS, min_new_tokens=40, max_new_tokens=40)


def bad_generation_gpt2():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, **SIZE))
    model.eval().generate(IDS, max_new_tokens=40)


def bad_sampling():
    model = llama().eval()
    model.lm_head.weight.data[3] = float("nan")
    model.generate(IDS, do_sample=True, top_k=0, max_new_tokens=2)


def bad_label_under_lora():
    model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM"))
    model(input_ids=IDS, labels=with_label(600))


def bad_class():
    llama(transformers.LlamaForSequenceClassification, num_labels=3)(IDS, labels=torch.tensor([3]))


class OwnFusedLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids).logits
        return {"loss": -(logits.log_softmax(-1) * (labels[..., None] == torch.arange(512))).sum()}


def bad_label_in_own_fused_loss():
    llama(OwnFusedLoss)(input_ids=IDS, labels=with_label(600))


class OwnConventions(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels, ignored):
        logits = super().forward(inputs_embeds=self.get_input_embeddings()(input_ids.clamp(min=0))).logits
        return {"loss": F.cross_entropy(logits[0], labels[0], ignore_index=ignored)}


def fine_placeholders_and_ignore_index():
    for ignored in (-1, 9999):
        llama(OwnConventions)(input_ids=with_label(-200), labels=with_label(ignored), ignored=ignored)


def fine_first_label_is_never_used():
    llama()(input_ids=IDS, labels=with_label(600, column=0))


def fine_rotary_past_its_length():
    llama().eval().generate(IDS, min_new_tokens=40, max_new_tokens=40)


if transformers.__version__ >= "5":
    import datasets
    import trl

    def train_sft(label):
        rows = [
            {"input_ids": IDS[0].tolist(), "labels": with_label(label if n == 2 else 7)[0].tolist()} for n in range(4)
        ]
        with tempfile.TemporaryDirectory() as folder:
            options = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
            trl.SFTTrainer(
                llama(),
                trl.SFTConfig(folder, use_cpu=True, bf16=False, report_to="none", save_strategy="no", **options),
                train_dataset=datasets.Dataset.from_list(rows),
                processing_class=transformers.AutoTokenizer.from_pretrained(sys.argv[1]),
                peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if label < 0 else None,
            ).train()

    def bad_label_under_trl():
        train_sft(600)

    def bad_negative_label_under_trl_and_lora():
        train_sft(-1)

    def fine_trl():
        train_sft(-100)

    def bad_compiled_ids():
        torch.compile(llama(), backend="eager")(with_label(512))

    def fine_ignore_index_argument():
        llama()(input_ids=IDS, labels=with_label(-1), ignore_index=-1)


cases.run(globals())
