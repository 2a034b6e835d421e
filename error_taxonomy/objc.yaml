# Numbers and names follow Table 3 of Li et al., arXiv 2601.21214.
types:
  - number: 1
    name: name_recall
    description: The name is wrong.
    slots: [name]
  - number: 2
    name: object_information_recall
    description: The verb, count or object is wrong, or the count in the sum.
    slots: [verb, count, fruit]
  - number: 3
    name: local_result_copy
    description: The previous total is wrong, in a step or the conclusion.
    slots: [previous, answer]
  - number: 4
    name: local_calculation
    description: The sum is wrong.
    slots: [total]
  - number: 5
    name: less_hops
    description: The conclusion comes before the last hop.
    slots: [less_hops]
  - number: 6
    name: more_hops
    description: A step follows the last hop.
    slots: [more_hops]
