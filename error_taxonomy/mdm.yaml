# Numbers and names follow Table 3 of Li et al., arXiv 2601.21214.
types:
  - number: 1
    name: operand_recall
    description: An operand is wrong, wherever it is recalled.
    slots: [left, right]
  - number: 2
    name: digit
    description: The digit in a step's heading is wrong.
    slots: [digit]
  - number: 3
    name: digit_copy
    description: The digit is copied wrongly into its product.
    slots: [factor]
  - number: 4
    name: local_calculation
    description: The product is wrong.
    slots: [product]
  - number: 5
    name: shift
    description: The place name, shift count or shifted value is wrong.
    slots: [place, shift, shifted]
  - number: 6
    name: less_hops
    description: The additions begin before the last digit.
    slots: [less_hops]
  - number: 7
    name: more_hops
    description: A multiplication follows the last digit.
    slots: [more_hops]
  - number: 8
    name: local_result_copy
    description: A partial result or sum is copied wrongly into the additions or the final line.
    slots: [parts, previous, part, answer]
  - number: 9
    name: calculation
    description: A sum is wrong.
    slots: [total]
unchecked: [unit]
