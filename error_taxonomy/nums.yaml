# Numbers and names follow Table 3 of Li et al., arXiv 2601.21214.
types:
  - number: 1
    name: time_recall
    description: A start or end time, or its index, is wrong.
    slots: [index, start, end]
  - number: 2
    name: time_copy
    description: A time copied into the range, or the query time, is wrong.
    slots: [low, high, query]
  - number: 3
    name: local_result_copy
    description: The previous count is wrong, in a step or the conclusion.
    slots: [previous, answer]
  - number: 4
    name: local_calculation
    description: The sum is wrong.
    slots: [count]
  - number: 5
    name: condition_judge
    description: Within is taken for not within, or the reverse.
    slots: [verdict]
  - number: 6
    name: calculation_logic
    description: It adds when it shouldn't, or doesn't when it should.
    slots: [variant]
  - number: 7
    name: less_hops
    description: The conclusion comes before the last hop.
    slots: [less_hops]
  - number: 8
    name: more_hops
    description: A step follows the last hop.
    slots: [more_hops]
