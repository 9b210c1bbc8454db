"""Engines for the tests, in a module that their processes can import."""

import os


def load_right(subject, path):
    return lambda: subject.expected


def load_wrong(subject, path):
    return lambda: [subject.expected[0] * 2]


def load_raising(subject, path):
    raise ValueError("no licence")


def load_crashing(subject, path):
    os.abort()
