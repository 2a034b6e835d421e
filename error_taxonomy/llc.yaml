# Numbers and names follow Table 3 of Li et al., arXiv 2601.21214.
types:
  - number: 1
    name: word_recall
    description: The word is wrong.
    slots: [word]
  - number: 2
    name: letter
    description: The last letter is wrong.
    slots: [letter]
  - number: 3
    name: concatenation
    description: The running string is wrong, in a step or the conclusion.
    slots: [letters, answer]
  - number: 4
    name: less_hops
    description: The conclusion comes before the last hop.
    slots: [less_hops]
  - number: 5
    name: more_hops
    description: A step follows the last hop.
    slots: [more_hops]
