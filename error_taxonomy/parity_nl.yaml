# Numbers and names follow Table 3 of Li et al., arXiv 2601.21214.
types:
  - number: 1
    name: initial_state_recall
    description: The starting side is wrong.
    slots: [start]
  - number: 2
    name: name_recall
    description: The name is wrong.
    slots: [name]
  - number: 3
    name: action_recall
    description: A flip is taken for none, or the reverse.
    slots: [action]
  - number: 4
    name: state_recall
    description: The side, or "remains", is wrong on a step with no flip.
    slots: [keep.change, keep.side]
  - number: 5
    name: state_update
    description: The side, or "becomes", is wrong after a flip.
    slots: [flip.change, flip.side]
  - number: 6
    name: less_hops
    description: The conclusion comes before the last hop.
    slots: [less_hops]
  - number: 7
    name: more_hops
    description: A step follows the last hop.
    slots: [more_hops]
  - number: 8
    name: final_state_copy
    description: The side in the conclusion is wrong.
    slots: [answer]
unchecked: [last_name]
