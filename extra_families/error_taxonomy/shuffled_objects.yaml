types:
  - number: 1
    name: start_recall
    description: The people or their first objects are listed wrongly.
    slots: [names, begin.items]
  - number: 2
    name: name_recall
    description: A name is wrong, in a swap or the conclusion.
    slots: [first, second, asked]
  - number: 3
    name: missed_swap
    description: A place in the list keeps the object that it should give up.
    slots: [swap.items]
    sources: [previous_step]
  - number: 4
    name: state_update
    description: The list after a swap is wrong in any other way.
    slots: [swap.items]
  - number: 5
    name: less_hops
    description: The conclusion comes before the last hop.
    slots: [less_hops]
  - number: 6
    name: more_hops
    description: A step follows the last hop.
    slots: [more_hops]
  - number: 7
    name: final_lookup
    description: The object in the conclusion is wrong.
    slots: [answer]
