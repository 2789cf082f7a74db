// LeetGPU's older starters include this. It declared only the function that they go on to define.
