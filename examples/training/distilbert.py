"""A private fine-tune of DistilBERT's last block and head on made-up reviews.

It needs the `frameworks` extra, and downloads the model (270 MB) on its first run.
"""

import argparse
import itertools

import pandas as pd
import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased"


def made_up_reviews():
    things = ["film", "book", "meal", "hotel", "concert", "lecture", "game", "journey"]
    degrees = ["quite", "truly", "rather", "simply"]
    verdicts = {"dull": 0, "awful": 0, "tiresome": 0, "lovely": 1, "superb": 1, "delightful": 1}
    for thing, degree, verdict in itertools.product(things, degrees, verdicts):
        yield f"The {thing} was {degree} {verdict}.", verdicts[verdict]


def encoded(reviews, tokenizer):
    for text, label in reviews:
        tokens = tokenizer(text, padding="max_length", max_length=12, truncation=True)
        yield {
            "input_ids": torch.tensor(tokens["input_ids"]),
            "attention_mask": torch.tensor(tokens["attention_mask"]),
            "labels": torch.tensor(label),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--reviews", help="a CSV file with the columns text and label")
    parser.add_argument("--out", help="where to save the weights that were trained")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2).to(device)
    model.requires_grad_(False)
    for part in (model.distilbert.transformer.layer[-1], model.pre_classifier, model.classifier):
        part.requires_grad_(True)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    reviews = pd.read_csv(options.reviews).to_numpy() if options.reviews else made_up_reviews()
    data = list(encoded(reviews, AutoTokenizer.from_pretrained(NAME)))
    engine = PrivacyEngine()
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model.train(),
        optimizer=torch.optim.AdamW(trained, lr=5e-4),
        data_loader=DataLoader(data, batch_size=12),
        target_epsilon=4.0,
        target_delta=1e-5,
        epochs=options.epochs,
        max_grad_norm=0.5,
    )
    for _ in range(options.epochs):
        for batch in loader:
            optimizer.zero_grad()
            model(**{key: value.to(device) for key, value in batch.items()}).loss.backward()
            optimizer.step()
    if options.out:
        torch.save([parameter.detach() for parameter in trained], options.out)
    print(f"epsilon = {engine.get_epsilon(1e-5):.2f}")


if __name__ == "__main__":
    main()
