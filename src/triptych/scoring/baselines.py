"""What a classifier has to beat. Each gives (examples, classes) decisions."""

from collections.abc import Iterable

import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC
from torch import Tensor

from triptych.preprocessing.description import Classes
from triptych.scoring.decisions import decide


def majority(classes: Classes, examples: int) -> Tensor:
    """Always the commonest training class or, with several labels, those that most training examples have."""
    margin = torch.tensor(classes.counts) - classes.examples / 2
    return decide(margin.expand(examples, -1), classes.multilabel)


def tfidf_linear(
    train_texts: Iterable[str], train_targets: Tensor, texts: Iterable[str], *, multilabel: bool, spaced: bool = True
) -> Tensor:
    """A linear SVM on TF-IDF of 1- and 2-grams: of words or, for a script that is not `spaced`, of characters."""
    vectorizer = TfidfVectorizer(
        analyzer="word" if spaced else "char",
        ngram_range=(1, 2),
        sublinear_tf=True,
        min_df=2 if len(train_targets) >= 1000 else 1,
    )
    model = OneVsRestClassifier(LinearSVC(random_state=0))
    model.fit(vectorizer.fit_transform(train_texts), train_targets.numpy())
    return decide(torch.from_numpy(model.decision_function(vectorizer.transform(texts))), multilabel)
