types:
  - number: 1
    name: distractor
    description: A step takes up a variable that is not in the chain.
    slots: [parent, name]
    sources: [distractor]
  - number: 2
    name: invented_variable
    description: A step has a variable that the question lacks.
    slots: [parent, name]
    sources: [invented]
  - number: 3
    name: variable_recall
    description: Any other variable is wrong, as when one of the chain comes out of turn.
    slots: [root, parent, name, asked]
  - number: 4
    name: operand_recall
    description: The given value, a sign or an amount is wrong.
    slots: [start, sign, amount]
  - number: 5
    name: local_result_copy
    description: The previous value is wrong, in a step or the conclusion.
    slots: [previous, answer]
  - number: 6
    name: local_calculation
    description: The result is wrong.
    slots: [value]
  - number: 7
    name: less_hops
    description: The conclusion comes before the last hop.
    slots: [less_hops]
  - number: 8
    name: more_hops
    description: A step follows the last hop.
    slots: [more_hops]
