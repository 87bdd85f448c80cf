"""Clusters the docstrings of four standard modules by topic. On unit vectors, Euclidean distance ranks like cosine."""

import argparse
import decimal
import inspect
import socket
import threading

import numpy as np
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from streamkm import global_kmeans

documents = {
    text: module.__name__
    for module in (argparse, decimal, socket, threading)
    for _, cls in inspect.getmembers(module, inspect.isclass)
    for member in vars(cls).values()
    if inspect.isroutine(member) and len(text := member.__doc__ or "") > 100
}
vectorizer = TfidfVectorizer(stop_words="english", sublinear_tf=True, min_df=2)
tfidf_matrix = vectorizer.fit_transform(list(documents))
labels = global_kmeans(normalize(TruncatedSVD(8, random_state=0).fit_transform(tfidf_matrix)), 6).labels

modules, correct_count = np.array(list(documents.values())), 0
for c in range(6):
    names, counts = np.unique(modules[labels == c], return_counts=True)
    top_terms = vectorizer.get_feature_names_out()[
        np.asarray(tfidf_matrix[labels == c].sum(axis=0))[0].argsort()[::-1][:4]
    ]
    print(f"{counts.sum():3} documents, mostly from {names[counts.argmax()]}: {', '.join(top_terms)}")
    correct_count += counts.max()
print(f"{correct_count / len(labels):.0%} are with their own module")
