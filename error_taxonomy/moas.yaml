# Numbers and names follow Table 3 of Li et al., arXiv 2601.21214.
types:
  - number: 1
    name: operand_recall
    description: The first operand, or an operand inside an equation, is wrong.
    slots: [first, operand]
  - number: 2
    name: operation_recall
    description: The verb or number of "Add 48" is wrong.
    slots: [verb, amount]
  - number: 3
    name: local_result_copy
    description: The previous result is wrong, in a step or the conclusion.
    slots: [previous, answer]
  - number: 4
    name: operand_interpretation
    description: The sign in the equation is wrong.
    slots: [sign]
  - number: 5
    name: local_calculation
    description: The result is wrong.
    slots: [result]
  - number: 6
    name: less_hops
    description: The conclusion comes before the last hop.
    slots: [less_hops]
  - number: 7
    name: more_hops
    description: A step follows the last hop.
    slots: [more_hops]
