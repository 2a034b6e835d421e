# Numbers and names follow Table 3 of Li et al., arXiv 2601.21214.
types:
  - number: 1
    name: operation_recall
    description: The log entry is wrong.
    slots: [entry]
  - number: 2
    name: depth_copy
    description: The initial or previous depth is wrong.
    slots: [previous]
  - number: 3
    name: local_calculation
    description: The rule applied or the value computed is wrong.
    slots: [variant, lowered, depth]
  - number: 4
    name: less_hops
    description: The conclusion comes before the last hop.
    slots: [less_hops]
  - number: 5
    name: more_hops
    description: A step follows the last hop.
    slots: [more_hops]
  - number: 6
    name: final_depth_copy
    description: The depth in the conclusion is wrong.
    slots: [answer]
