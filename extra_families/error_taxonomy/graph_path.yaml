types:
  - number: 1
    name: position_copy
    description: The node that was reached is wrong, in the next step or the conclusion.
    slots: [tail, answer]
  - number: 2
    name: distractor
    description: An edge is taken to lead to a node off the path.
    slots: [head]
    sources: [distractor]
  - number: 3
    name: invented_node
    description: An edge is taken to lead to a node that the graph lacks.
    slots: [head]
    sources: [invented]
  - number: 4
    name: out_of_turn
    description: An edge is taken to lead to another node of the path.
    slots: [head]
  - number: 5
    name: less_hops
    description: The conclusion comes before the last hop.
    slots: [less_hops]
  - number: 6
    name: more_hops
    description: A step follows the last hop.
    slots: [more_hops]
