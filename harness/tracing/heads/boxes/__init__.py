"""Find out how a model decodes its boxes, by running its decoding on logits that we choose.

A detector's last convolutions are its *raw heads*. They hold a *candidate* for each anchor in each
cell, and a candidate has these *entries*: x, y, width, height, objectness and one for each class.
Many models go on to decode the heads, each in code of its own. We do not read that code. We
overwrite the heads while the model runs, and watch what it returns (`probe`).

Take a 64×64 image and one head with 2×2 cells, one anchor and two classes. That makes four
candidates of seven entries. The model returns 24 numbers, of which we know nothing yet. With every
candidate at the *baseline*, where the logits of the box and the objectness are 0, they are:

     6  11  26  21  0.26  0.31
    38  11  58  21  0.26  0.31
     6  43  26  53  0.26  0.31
    38  43  58  53  0.26  0.31

1. What is each number computed from? Change one entry in all candidates, and see which numbers
   change. The first and the third of each row change with x and with the width, so their *role* is
   X | WIDTH. The last two have the role OBJECTNESS | CLASSES (`columns`).
2. Whose is it? Change candidates 1 and 3, and in another run 2 and 3. A number that changes only in
   the second run has the binary owner 10, which is candidate 2. A *column* is then one number of
   each candidate, all with the same role, wherever the output keeps them (`columns`).
3. Where are the boxes? Two columns with the role X | WIDTH can only be the left and the right edge.
   The first centre is then (16, 16), which is in the middle of its cell if the unit is pixels. A
   box at the baseline has its anchor's size, so the anchor is 20×10 (`places`).
4. Where are the scores? Run random logits, and look for columns that equal a known formula. Here
   they are sigmoid(objectness) · sigmoid(class) (`scores`).
5. Which formulas made the boxes? In the same run, each size is exp(logit) times the anchor, and
   each centre is sigmoid(logit) into its cell. That is YOLOv3's decoding (`formula`).
6. Do they hold for the largest and the smallest boxes too? Darknet has no clamp (`clamps`).

`anchored` takes these steps in turn, and `distances` does the like for YOLOv8's heads, which have
no anchors. `decoder` tries each way to divide the heads into candidates. Its result, a `Decoder`,
says what the [yolo] sections must hold, and reads the model's own boxes for a real image.

`layout` is for a model that only rearranges its heads. `signs` tells from the operations alone that
a model makes boxes, even if we cannot read them.
"""
