# Figures 26 to 32 of Li et al., arXiv 2601.21214, with the damage of text extraction undone.
parity_nl:
  figure: 26
  question: |-
    The coin is initially heads up. Then Matthew doesn't flip. Then Daniel flips. Then Carter flips. Then Carter doesn't flip. Then Ethan flips. Then Matthew doesn't flip. Then Ethan flips. Then Daniel doesn't flip. Then Matthew flips. Then Ethan flips. Is the coin finally heads up or tails up?
  solution: |-
    Let's analyze the sequence of events step-by-step to determine the final state of the coin.

    1. The coin starts heads up.
    2. Matthew doesn't flip the coin. (Coin remains heads up.)
    3. Daniel flips the coin. (Coin becomes tails up.)
    4. Carter flips the coin. (Coin becomes heads up.)
    5. Carter doesn't flip the coin. (Coin remains heads up.)
    6. Ethan flips the coin. (Coin becomes tails up.)
    7. Matthew doesn't flip the coin. (Coin remains tails up.)
    8. Ethan flips the coin. (Coin becomes heads up.)
    9. Daniel doesn't flip the coin. (Coin remains heads up.)
    10. Matthew flips the coin. (Coin becomes tails up.)
    11. Ethan flips the coin. (Coin becomes heads up.)

    After going through each step, we see that the coin ends up heads up after the last flip by Ethan. Therefore, the coin is heads up.
mdm:
  figure: 27
  question: |-
    326 * 3589 = ? please think step-by-step.
  solution: |-
    Let's break down the multiplication of 326 and 3589 step-by-step. We will multiply 326 by each digit of 3589 and then add the results.

    **Step 1: Multiply 326 by 9 (units place of 3589)**
    \[326 * 9 = 2934\]
    (Shift this result 0 places to the left: \[2934\])

    **Step 2: Multiply 326 by 8 (tens place of 3589)**
    \[326 * 8 = 2608\]
    (Shift this result 1 place to the left: \[26080\])

    **Step 3: Multiply 326 by 5 (hundreds place of 3589)**
    \[326 * 5 = 1630\]
    (Shift this result 2 places to the left: \[163000\])

    **Step 4: Multiply 326 by 3 (thousands place of 3589)**
    \[326 * 3 = 978\]
    (Shift this result 3 places to the left: \[978000\])

    **Step 5: Add all the results together**
    \[2934 + 26080 + 163000 + 978000\]

    **Step 6: Perform the addition step-by-step**
    \[2934 + 26080 = 29014\]
    \[29014 + 163000 = 192014\]
    \[192014 + 978000 = 1170014\]

    **Final Result**
    \[326 * 3589 = 1170014\]
llc:
  figure: 28
  question: |-
    Take the last letters of the words in "garden sound valid potato numb write tiger truth sound hotel" and concatenate them.
  solution: |-
    Let us concatenate the last letters one by one.

    1. The last letter of 'garden' is 'n'. The current concatenating result is 'n'.
    2. The last letter of 'sound' is 'd'. The current concatenating result is 'nd'.
    3. The last letter of 'valid' is 'd'. The current concatenating result is 'ndd'.
    4. The last letter of 'potato' is 'o'. The current concatenating result is 'nddo'.
    5. The last letter of 'numb' is 'b'. The current concatenating result is 'nddob'.
    6. The last letter of 'write' is 'e'. The current concatenating result is 'nddobe'.
    7. The last letter of 'tiger' is 'r'. The current concatenating result is 'nddober'.
    8. The last letter of 'truth' is 'h'. The current concatenating result is 'nddoberh'.
    9. The last letter of 'sound' is 'd'. The current concatenating result is 'nddoberhd'.
    10. The last letter of 'hotel' is 'l'. The current concatenating result is 'nddoberhdl'.

    Therefore, the answer is 'nddoberhdl'.
moas:
  figure: 29
  question: |-
    17 + 48 - 25 + 99 - 4 - 85 + 19 + 68 - 31 - 88 = ? Please think step-by-step.
  solution: |-
    Certainly! Let us solve the equation step by step:

    1. Start with 17.
    2. Add 48: 17 + 48 = 65.
    3. Subtract 25: 65 - 25 = 40.
    4. Add 99: 40 + 99 = 139.
    5. Subtract 4: 139 - 4 = 135.
    6. Subtract 85: 135 - 85 = 50.
    7. Add 19: 50 + 19 = 69.
    8. Add 68: 69 + 68 = 137.
    9. Subtract 31: 137 - 31 = 106.
    10. Subtract 88: 106 - 88 = 18.

    So, the final answer is 18.
clf:
  figure: 30
  question: |-
    Python code:

    ```
    def min_operations(logs):
        folder_depth = 0
        for operation in logs:
            if operation == '../':
                folder_depth = max(0, folder_depth - 1)
            elif operation != './':
                folder_depth += 1
        return folder_depth
    ```

    Given a list of change folder operations: "logs = ['d1/', 'd2/', '../', 'd2/', 'd3/', './', '../', 'd3/', 'd4/', './']", what is the return value (folder_depth) when running the "min_operations()" function with the input "logs"?
  solution: |-
    Let us break down the operations and compute the folder depth step-by-step for the given list logs = ['d1/', 'd2/', '../', 'd2/', 'd3/', './', '../', 'd3/', 'd4/', './'].

    1. **Initial state:** folder_depth = 0.
    2. **Operation 'd1/':** folder_depth = folder_depth + 1 = 0 + 1 = 1.
    3. **Operation 'd2/':** folder_depth = folder_depth + 1 = 1 + 1 = 2.
    4. **Operation '../':** folder_depth = max(0, folder_depth - 1) = max(0, 1) = 1.
    5. **Operation 'd2/':** folder_depth = folder_depth + 1 = 1 + 1 = 2.
    6. **Operation 'd3/':** folder_depth = folder_depth + 1 = 2 + 1 = 3.
    7. **Operation './':** folder_depth = 3. (no change)
    8. **Operation '../':** folder_depth = max(0, folder_depth - 1) = max(0, 2) = 2.
    9. **Operation 'd3/':** folder_depth = folder_depth + 1 = 2 + 1 = 3.
    10. **Operation 'd4/':** folder_depth = folder_depth + 1 = 3 + 1 = 4.
    11. **Operation './':** folder_depth = 4. (no change)

    Therefore, the final return value (folder_depth) for the "min_operation()" function with the input "logs" is 4.
    So the answer is 4.
objc:
  figure: 31
  question: |-
    Alessia got 4 bananas. Gregory picked up 6 watermelons. Lila acquired 4 lemons. Lila bought 3 pineapples. Alan obtained 3 strawberries. Alessia obtained 7 lemons. Alan picked up 9 watermelons. Gregory picked up 6 apples. Alessia picked up 2 oranges. Alan acquired 8 apples.

    How many fruit items are mentioned above? Please think step-by-step to answer the question.
  solution: |-
    Let's go through the information step-by-step to count the total number of fruit items mentioned.

    1. Initially the total number is 0.
    2. **Sentence:** Alessia got 4 bananas. **Current Total Number:** 0 + 4 = 4.
    3. **Sentence:** Gregory picked up 6 watermelons. **Current Total Number:** 4 + 6 = 10.
    4. **Sentence:** Lila acquired 4 lemons. **Current Total Number:** 10 + 4 = 14.
    5. **Sentence:** Lila bought 3 pineapples. **Current Total Number:** 14 + 3 = 17.
    6. **Sentence:** Alan obtained 3 strawberries. **Current Total Number:** 17 + 3 = 20.
    7. **Sentence:** Alessia obtained 7 lemons. **Current Total Number:** 20 + 7 = 27.
    8. **Sentence:** Alan picked up 9 watermelons. **Current Total Number:** 27 + 9 = 36.
    9. **Sentence:** Gregory picked up 6 apples. **Current Total Number:** 36 + 6 = 42.
    10. **Sentence:** Alessia picked up 2 oranges. **Current Total Number:** 42 + 2 = 44.
    11. **Sentence:** Alan acquired 8 apples. **Current Total Number:** 44 + 8 = 52.

    Therefore, the total number of fruit items mentioned is 52.
nums:
  figure: 32
  question: |-
    Python code:

    ```
    def solution(startTime: List[int], endTime: List[int], queryTime: int):
        count = 0
        for i in range(len(startTime)):
            if startTime[i] <= queryTime <= endTime[i]:
                count += 1
        return count
    ```

    startTime = [1, 2, 3, 4, 6, 2, 5, 1, 2, 4], endTime = [4, 8, 5, 5, 9, 5, 7, 3, 4, 9], queryTime = 4. What is the final return value after running the function solution(startTime, endTime, queryTime)?
  solution: |-
    Let's go through each event and check if queryTime (which is 4) falls within the range of each event's start and end times:

    1. startTime[0] = 1, endTime[0] = 4. **range**: [1, 4], 4 is within this range. **count**: 0 + 1 = 1.
    2. startTime[1] = 2, endTime[1] = 8. **range**: [2, 8], 4 is within this range. **count**: 1 + 1 = 2.
    3. startTime[2] = 3, endTime[2] = 5. **range**: [3, 5], 4 is within this range. **count**: 2 + 1 = 3.
    4. startTime[3] = 4, endTime[3] = 5. **range**: [4, 5], 4 is within this range. **count**: 3 + 1 = 4.
    5. startTime[4] = 6, endTime[4] = 9. **range**: [6, 9], 4 is not within this range. **count**: 4.
    6. startTime[5] = 2, endTime[5] = 5. **range**: [2, 5], 4 is within this range. **count**: 4 + 1 = 5.
    7. startTime[6] = 5, endTime[6] = 7. **range**: [5, 7], 4 is not within this range. **count**: 5.
    8. startTime[7] = 1, endTime[7] = 3. **range**: [1, 3], 4 is not within this range. **count**: 5.
    9. startTime[8] = 2, endTime[8] = 4. **range**: [2, 4], 4 is within this range. **count**: 5 + 1 = 6.
    10. startTime[9] = 4, endTime[9] = 9. **range**: [4, 9], 4 is within this range. **count**: 6 + 1 = 7.

    After checking all events, the function returns the final count, which is 7.
