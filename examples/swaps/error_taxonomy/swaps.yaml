types:
  - {number: 1, name: name_recall, slots: [first, second, one, other, asked], description: A name is wrong.}
  - {number: 2, name: action_recall, slots: [action], description: The action is wrong.}
  - {number: 3, name: rule, slots: [variant], description: The action has the wrong effect.}
  - {number: 4, name: tracking, slots: [first_item, second_item], description: An object is wrong.}
  - {number: 5, name: less_hops, slots: [less_hops], description: It concludes too early.}
  - {number: 6, name: more_hops, slots: [more_hops], description: A step follows the last one.}
  - {number: 7, name: final_recall, slots: [answer], description: The final object is wrong.}
